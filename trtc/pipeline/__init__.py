"""The shipped rules and passes in their order, the user's additions, and what they could not fix."""

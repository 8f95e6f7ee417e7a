"""Running rules and passes to a fixpoint."""

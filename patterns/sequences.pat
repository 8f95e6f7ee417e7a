# Optionals. Sequences are lowered in passes/control_flow/sequences.py.

pattern sequence_or_tensor() = SequenceConstruct(*_) | SequenceEmpty(**_) | SplitToSequence(*_, **_) | _: _

legalize known_optional "Whether an optional holds a value follows from the node that made it."
  for     Op in [OptionalHasElement, OptionalGetElement]
  match   Op(Optional(held?, **_) | held @ sequence_or_tensor()) | OptionalHasElement()
  rewrite held if Op == "OptionalGetElement" else tensor(present(held), bool)
  example (x: f32[n]) => OptionalHasElement(Optional(x)), OptionalHasElement(), OptionalGetElement(x)

"""ONNX's numbers for element types, for code that runs without onnx. Each equals the `DataType` of its name."""

F32, U8, I8, I32, I64, BOOL, F16, BF16 = 1, 2, 3, 6, 7, 9, 10, 16

# The linear and scaling operators of ai.onnx.ml, which skl2onnx writes. They compute in float32.

operator ai.onnx.ml.Scaler(x, offset=none, scale=none)
legalize ml_scaler "Subtract the offsets, and multiply by the scales."
  match   ai.onnx.ml.Scaler(x, offset=offset, scale=scale)
  rewrite Mul(Sub(tensor(x, f32), default(offset, 0)), default(scale, 1))
  example for T in [f32, i64] (x: T[n, 2]) => ai.onnx.ml.Scaler(x, offset=[1.0, 2.0], scale=[0.5, 3.0])

operator ai.onnx.ml.Normalizer(x, norm="MAX")
legalize ml_normalizer "Divide each row by its norm, unless that is 0."
  match   ai.onnx.ml.Normalizer(given, norm=norm)
  when    norm in ["MAX", "L1", "L2"]
  let     x    = tensor(given, f32)
  let     size = ReduceMax(x, [-1]) if norm == "MAX" else ReduceL1(x, [-1]) if norm == "L1" else ReduceL2(x, [-1])
  rewrite Div(x, Where(Equal(size, 0), 1, size))
  example for norm in ["MAX", "L1", "L2"] (x: f32[n, 2]) => ai.onnx.ml.Normalizer(Round(x), norm=norm)

operator ai.onnx.ml.Binarizer(x, threshold=0.0)
legalize ml_binarizer "1 above the threshold, and 0 elsewhere."
  match   ai.onnx.ml.Binarizer(x: T, threshold=threshold)
  rewrite Cast(Greater(tensor(x, f32), threshold), to=T)
  example (x: f32[n, 3]) => ai.onnx.ml.Binarizer(x, threshold=0.5)

operator ai.onnx.ml.Imputer(x, imputed_value_floats=none, imputed_value_int64s=none, replaced_value_float=0.0,
  replaced_value_int64=0)
legalize ml_imputer "Replace the missing values."
  match   ai.onnx.ml.Imputer(x: T, imputed_value_floats=floats, imputed_value_int64s=integers,
            replaced_value_float=real, replaced_value_int64=whole)
  let     old = tensor(whole if is_integer(T) else real, T)
  let     new = tensor(integers if is_integer(T) else floats, T)
  rewrite Where(IsNaN(x) if not is_integer(T) and value(IsNaN(old)) != 0 else Equal(x, old), new, x)
  example for old in [nan, 1.0] (x: f32[n, 2]) =>
    ai.onnx.ml.Imputer(Sqrt(Round(x)), imputed_value_floats=[5.0, 6.0], replaced_value_float=old)

legalize ml_array_feature_extractor "Gather along the last axis."
  match   ai.onnx.ml.ArrayFeatureExtractor(x, indices)
  rewrite Gather(Unsqueeze(x, [0]) if rank(x) == 1 else x, Reshape(indices, [-1]), axis=-1)
  example (x: f32[n, 4], v: i64[4], i: i64[m, 1] in 0..3) =>
    ai.onnx.ml.ArrayFeatureExtractor(x, i), ai.onnx.ml.ArrayFeatureExtractor(v, i)

operator ai.onnx.ml.FeatureVectorizer(*features, inputdimensions=none)
legalize ml_feature_vectorizer "Concat."
  match   ai.onnx.ml.FeatureVectorizer(*features, inputdimensions=widths)
  when    [shape(x)[1:] for x in features] == chunks(widths, 1) else "each input must be a matrix of its stated width"
  rewrite Concat(*[tensor(x, f32) for x in features], axis=1)
  example (x: f32[n, 2], y: f32[n, 1]) => ai.onnx.ml.FeatureVectorizer(x, y, inputdimensions=[2, 1])

operator ai.onnx.ml.OneHotEncoder(x, cats_int64s=none, zeros=1)
legalize ml_one_hot_encoder "Compare with each category."
  match   ai.onnx.ml.OneHotEncoder(x, cats_int64s=categories, zeros=allows_others)
  let     y = Where(Equal(Unsqueeze(tensor(x, i64), [-1]), categories), 1.0, 0.0)
  rewrite y if allows_others != 0 else assuming(y, "OneHotEncoder is given only categories that it knows")
  example (x: i64[n, 2] in 0..4) => ai.onnx.ml.OneHotEncoder(x, cats_int64s=[3, 1, 2])

define linear(given, coefficients, intercepts, count)
  let     x = Unsqueeze(tensor(given, f32), [0]) if rank(given) == 1 else tensor(given, f32)
  let     y = MatMul(x, Transpose(Reshape(tensor(coefficients, f32), [count, -1])))
  gives   Add(y, intercepts) if present(intercepts) else y

define transformed(scores, how)
  when    how in ["NONE", "LOGISTIC", "SOFTMAX"] else "its post_transform is not supported"
  gives   Sigmoid(scores) if how == "LOGISTIC" else Softmax(scores) if how == "SOFTMAX" else scores

operator ai.onnx.ml.LinearRegressor(x, coefficients=none, intercepts=none, targets=1, post_transform="NONE")
legalize ml_linear_regressor "A MatMul."
  match   ai.onnx.ml.LinearRegressor(x, coefficients=weights, intercepts=bias, targets=count, post_transform=how)
  when    count > 1 or how == "NONE" else "runtimes differ on the post_transform of a single target"
  rewrite transformed(linear(x, weights, bias, count), how)
  example for how in ["NONE", "LOGISTIC", "SOFTMAX"] (x: f32[n, 2]) =>
    ai.onnx.ml.LinearRegressor(x, coefficients=[1.0, 2.0, 3.0, -4.0], intercepts=[0.5, 1.0], targets=2,
      post_transform=how)

operator ai.onnx.ml.LinearClassifier(x, coefficients=none, intercepts=none, classlabels_ints=none, multi_class=0,
  post_transform="NONE")
legalize ml_linear_classifier "A MatMul, and the label of the highest score."
  match   ai.onnx.ml.LinearClassifier(x, coefficients=weights, intercepts=bias, classlabels_ints=labels, multi_class=_,
            post_transform=how)
  when    len(bias) > 1 and len(labels) == len(bias) else "it needs an intercept and an integer label for each class"
  let     scores = linear(x, weights, bias, len(bias))
  rewrite Gather(tensor(labels, i64), ArgMax(scores, axis=1, keepdims=0)), transformed(scores, how)
  example for how, result in [["NONE", 0], ["LOGISTIC", 1], ["SOFTMAX", 1]] (x: f32[n, 2]) => results(
    ai.onnx.ml.LinearClassifier(x, coefficients=[1.0, 2.0, 3.0, -4.0], intercepts=[0.5, 1.0], classlabels_ints=[7, 3],
      post_transform=how)[1])[result]

# Random operators that a target lacks, made of the ones that it has. They stay random.

# Standard float32 noise, in the form that every parser reads correctly.
define uniform(sizes)
  gives reshaped(RandomUniform(shape=sizes if len(sizes) > 0 else [1]), sizes) if constant(sizes)
        else RandomUniformLike(ConstantOfShape(sizes))

# A GPU's uniform noise can be 0 or 1, and a logarithm must see neither.
define above_zero() gives 1e-30
define below_one() gives 1 - 2 ** -24

define box_muller(pairs, axis)
  let   radius = Sqrt(Mul(Log(Max(Sub(1, Gather(pairs, 0, axis=axis)), above_zero())), -2))
  gives Mul(radius, Cos(Mul(Gather(pairs, 1, axis=axis), 2 * pi)))

define normal(sizes)
  let   native = reshaped(RandomNormal(shape=sizes if len(sizes) > 0 else [1]), sizes) if constant(sizes)
                 else RandomNormalLike(ConstantOfShape(sizes))
  gives native if legal(native) else box_muller(uniform([*sizes, 2]), len(sizes))

legalize standard_noise "Draw standard float32 noise, then scale and cast it."
  match   y @ RandomNormal(mean=offset, scale=scale, **rest) | RandomNormalLike(_, mean=offset, scale=scale, **rest)
            | RandomUniform(low=offset, high=high, **rest) | RandomUniformLike(_, low=offset, high=high, **rest)
  let     noise = normal(shape(y)) if present(scale) else uniform(shape(y))
  when    legal(noise) else "the target cannot draw standard noise of this shape either"
  rewrite Cast(Add(Mul(noise, scale if present(scale) else high - offset), offset), to=dtype(y))
  example (x: f32[n, 3]) => RandomUniformLike(x, low=-2.0, high=5.0), RandomNormal(shape=[2], mean=1.0)
  example on "nano" (x: f32[n, 3]) => RandomNormalLike(x, mean=1.0, scale=2.0)

legalize bernoulli "Compare uniform noise with the probability."
  match   y @ Bernoulli(chance, **rest)
  rewrite Cast(Less(Min(uniform(shape(chance)), below_one()), Cast(chance, to=f32)), to=dtype(y))
  example (p: f32[n, 9] in 0..1) => Bernoulli(p)

legalize multinomial "Sample a class as the largest logit once Gumbel noise is added."
  match   y @ Multinomial(logits: _[batch, classes], sample_size=count, **rest)
  let     noise = Clip(uniform([batch, count, classes]), above_zero(), below_one())
  let     noisy = Sub(Unsqueeze(Cast(logits, to=f32), [1]), Log(Neg(Log(noise))))
  rewrite Cast(ArgMax(noisy, axis=2, keepdims=0), to=dtype(y))
  example (x: f32[n, 5]) => Multinomial(x, sample_size=4)

legalize training_dropout "Mask with uniform noise. Outside training the ratio is 0, which keeps everything."
  match   Dropout(x: T, ratio? = 0.5, training, seed=_)
  let     share = Mul(tensor(ratio, f32), Cast(training, to=f32))
  let     kept  = Not(Less(uniform(shape(x)), share))
  rewrite Mul(x, Cast(Div(Cast(kept, to=f32), Sub(1, share)), to=T)), kept
  example (x: f32[n, 9], training: bool[]) => Dropout(x, 0.25, training), Dropout(x, none, true)[1]

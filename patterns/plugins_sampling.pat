# The plugins of TensorRT, mmdeploy and MMCV that read an image between its pixels.

# Both plugins number their modes as PyTorch does. A GridSample that was only renamed still has ONNX's attributes.
operator mmdeploy.grid_sampler(x, grid, interpolation_mode=0, padding_mode=none, align_corners=0, mode=none)
operator GridSample3D(x, grid, interpolation_mode=0, padding_mode=none, align_corners=0, mode=none,
  plugin_version="1", plugin_namespace="")
legalize grid_sampler_plugin "GridSample under a plugin's name."
  for     Op in [mmdeploy.grid_sampler, GridSample3D]
  match   Op(x, grid, interpolation_mode=number, mode=name, padding_mode=padding, align_corners=aligned, **lookup)
  let     modes    = [new for new, old in zip(["linear", "nearest", "cubic"], range(3))
                      if default(name, number) in [new, old] or default(name, number) == "bilinear" and old == 0]
  let     paddings = [new for new, old in zip(["zeros", "border", "reflection"], range(3))
                      if default(padding, 0) in [new, old]]
  when    len(modes) == 1 and len(paddings) == 1 else "the plugin has no such mode"
  rewrite GridSample(x, grid, mode=modes[0], padding_mode=paddings[0], align_corners=aligned)
  example for padding in [0, 1, 2] (x: f32[n, 2, 4, m], grid: f32[n, 3, 2, 2]) => Op(x, grid, padding_mode=padding)
  example (x: f32[n, 2, 4, m], grid: f32[n, 3, 2, 2]) => Op(x, grid, interpolation_mode=2)
  example (x: f32[n, 2, 4, 3, m], grid: f32[n, 3, 2, 2, 3]) =>
    Op(x, grid, interpolation_mode=1, align_corners=1), Op(x, grid, mode="bilinear", padding_mode="border")

operator TRTBicubicInterpolate(x, scale_factor=none, align_corners=0)
legalize mmdeploy_bicubic "A cubic Resize."
  match   TRTBicubicInterpolate(x: _[_, _, _, _], scale_factor=scales, align_corners=aligned)
  when    len(scales) == 2 and all([scale % 1 == 0 for scale in scales]) else "the plugin takes two whole scales"
  rewrite Resize(x, none, tensor([1, 1, *scales], f32), mode="cubic",
            coordinate_transformation_mode="align_corners" if aligned != 0 else "half_pixel")
  example for aligned in [0, 1] (x: f32[n, 2, 3, m]) =>
    TRTBicubicInterpolate(x, scale_factor=[2.0, 3.0], align_corners=aligned)

# mmdeploy writes each padding of MMCVDeformConv2d twice.
define deformed(x, offsets, mask, w, bias, stride, padding, dilation, groups, offset_groups)
  let     pads = take(padding, [0, 2]) if len(padding) == 4 else padding
  gives   DeformConv(x, w, offsets, bias, mask, strides=stride, pads=pads * 2, dilations=dilation, group=groups,
            offset_group=offset_groups)

operator MMCVDeformConv2d(x, offsets, w,
  stride=[1, 1], padding=[0, 0], dilation=[1, 1], groups=1, deform_groups=1, bias=0, im2col_step=32)
legalize mmcv_deform_conv "DeformConv under MMCV's name."
  match   MMCVDeformConv2d(x, offsets, w,
            stride=stride, padding=padding, dilation=dilation, groups=groups, deform_groups=sets, im2col_step=_)
  rewrite deformed(x, offsets, none, w, none, stride, padding, dilation, groups, sets)
  example (x: f32[n, 4, 3, 5], d: f32[n, 16, 4, 2], w: f32[2, 2, 2, 2]) =>
    MMCVDeformConv2d(x, d, w, stride=[1, 2], padding=[1, 1, 0, 0], groups=2, deform_groups=2)

# Releases differ in how they spell the groups.
operator MMCVModulatedDeformConv2d(x, offsets, mask, w, bias?, stride=[1, 1], padding=[0, 0], dilation=[1, 1],
  groups=1, deform_groups=1, group=1, deformable_group=1)
operator ModulatedDeformConv2d(x, offsets, mask, w, bias?, stride=[1, 1], padding=[0, 0], dilation=[1, 1],
  groups=1, deform_groups=1, group=1, deformable_group=1, plugin_version="1", plugin_namespace="")
legalize modulated_deform_conv "DeformConv with a mask."
  for     Op in [MMCVModulatedDeformConv2d, ModulatedDeformConv2d]
  match   Op(x, offsets, mask, w, bias?, stride=stride, padding=padding, dilation=dilation,
            groups=groups, group=group, deform_groups=sets, deformable_group=set, **lookup)
  rewrite deformed(x, offsets, mask, w, bias, stride, padding, dilation, max(groups, group), max(sets, set))
  example (x: f32[n, 2, 4, 3], d: f32[n, 8, 2, 4], mask: f32[n, 4, 2, 4], w: f32[3, 2, 2, 2], b: f32[3]) =>
    Op(x, d, mask, w, b, dilation=[2, 1], padding=[0, 1])

# `rows` has a row for each pixel, and an image begins at its row `first`. Positions and sizes are float32.
define tap(rows, first, height, width, y, x, weight)
  let     inside = And(And(Greater(y, -1), Less(y, height)), And(Greater(x, -1), Less(x, width)))
  let     row    = Add(first, Cast(full_precision(Where(inside, Add(Mul(y, width), x), 0)), to=i64))
  gives   Mul(Gather(rows, row), Unsqueeze(tensor(Where(inside, weight, 0), dtype(rows)), [-1]))

define bilinear(rows, first, height, width, y, x, weight)
  let     top, left = [Floor(y), Floor(x)]
  let     ys = [[top, Mul(Sub(Add(top, 1), y), weight)], [Add(top, 1), Mul(Sub(y, top), weight)]]
  let     xs = [[left, Sub(Add(left, 1), x)], [Add(left, 1), Sub(x, left)]]
  gives   Sum(*[tap(rows, first, height, width, ys[i // 2][0], xs[i % 2][0], Mul(ys[i // 2][1], xs[i % 2][1]))
                for i in range(4)])

define pixel_rows(x)
  let     batch, channels, height, width = shape(x)
  gives   reshaped(Transpose(x, perm=[0, 2, 3, 1]), [batch * height * width, channels])

define by_grid_sample(value, sizes, starts, at, weights)
  let     batch, keys, heads, width = shape(value)
  let     _, queries, _, levels, points = shape(weights)
  let     maps    = reshaped(Transpose(value, perm=[0, 2, 3, 1]), [batch * heads, width, keys])
  let     grids   = reshaped(Transpose(Sub(Mul(at, 2), 1), perm=[0, 2, 1, 3, 4, 5]),
                      [batch * heads, queries, levels, points, 2])
  let     samples = [GridSample(
                       reshaped(sliced(maps, 2, start, start + product(size)), [batch * heads, width, *size]),
                       Gather(grids, level, axis=2))
                     for level, size, start in zip(range(levels), chunks(sizes, 2), starts)]
  let     shares  = reshaped(Transpose(weights, perm=[0, 2, 1, 3, 4]), [batch * heads, 1, queries, levels * points])
  let     sums    = ReduceSum(Mul(Concat(*samples, axis=3), shares), [3], keepdims=0)
  gives   Transpose(reshaped(sums, [batch, heads, width, queries]), perm=[0, 3, 1, 2])

define by_gathers(value, sizes, starts, at, weights)
  let     batch, keys, heads, channels = shape(value)
  let     rows  = reshaped(Transpose(value, perm=[0, 2, 1, 3]), [batch * heads * keys, channels])
  let     maps  = Add(Mul(positions(batch, 0, 5), heads), positions(heads, 2, 5))
  let     first = Add(Mul(maps, keys), along(tensor(starts, i64), 3, 5))
  let     height, width = [Gather(tensor(sizes, f32), [axis], axis=1) for axis in range(2)]
  let     y, x  = [Sub(Mul(Gather(tensor(at, f32), axis, axis=5), size), 0.5)
            for axis, size in [[1, height], [0, width]]]
  gives   ReduceSum(bilinear(rows, first, height, width, y, x, tensor(weights, f32)), [3, 4], keepdims=0)

operator MultiscaleDeformableAttnPlugin_TRT(value, sizes, starts, at, weights, plugin_version="1", plugin_namespace="")
operator MMCVMultiScaleDeformableAttention(value, sizes, starts, at, weights, im2col_step=64)
legalize deformable_attention "A GridSample for each level; or Gathers, if the levels' sizes come from data."
  for     Op in [MultiscaleDeformableAttnPlugin_TRT, MMCVMultiScaleDeformableAttention]
  match   y @ Op(value: _[_, _, _, _], sizes, starts, at: _[_, _, _, _, _, 2], weights: _[_, _, _, _, _], **unused)
  let     is_known = from_shapes(sizes) and from_shapes(starts) and proved(len(values(sizes) + values(starts)) > 0)
  let     sums     = by_grid_sample(value, values(sizes), values(starts), at, weights) if is_known
                     else by_gathers(value, sizes, starts, at, weights)
  rewrite reshaped(sums, shape(y))
  example (v: f32[n, 8, 2, 3], at: f32[n, m, 2, 2, 3, 2] in -0.2..1.2, w: f32[n, m, 2, 2, 3]) =>
    Op(v, [[2, 3], [1, 2]], [0, 6], at, w)
  example (v: f32[n, 12, 2, 3], s: i32[2, 2] in 1..3, at: f32[n, m, 2, 2, 3, 2] in -0.2..1.2, w: f32[n, m, 2, 2, 3]) =>
    Op(v, s, [0, 3], at, w)

define coordinates(aligned) gives "half_pixel" if aligned != 0 else "output_half_pixel"

operator ROIAlign_TRT(x, regions, images, coordinate_transformation_mode=1, mode=1, output_height=1, output_width=1,
  sampling_ratio=0, spatial_scale=1.0, plugin_version="1", plugin_namespace="")
legalize roi_align_plugin "RoiAlign under the plugin's name."
  match   ROIAlign_TRT(x, regions, images, coordinate_transformation_mode=aligned, mode=averages,
            plugin_version=_, plugin_namespace=_, **rest)
  rewrite RoiAlign(x, regions, tensor(images, i64), coordinate_transformation_mode=coordinates(aligned),
            mode="avg" if averages != 0 else "max", **rest)
  example for mode in [0, 1] (x: f32[2, 2, 6, m], r: f32[n, 4] in 0..6, i: i32[n] in 0..1) =>
    ROIAlign_TRT(x, r, i, coordinate_transformation_mode=0, mode=mode, output_height=2, output_width=3)

define image_of(regions) gives Cast(Gather(regions, 0, axis=1), to=i64)

operator MMCVRoiAlign(x, regions, aligned=1, mode="avg", output_height=1, output_width=1, sampling_ratio=0,
  spatial_scale=1.0)
legalize mmcv_roi_align "RoiAlign, with each region's image taken from its first column."
  match   MMCVRoiAlign(x, regions: _[_, 5], aligned=aligned, mode=mode, **rest)
  when    mode == "avg" else "only its average is supported"
  rewrite RoiAlign(x, sliced(regions, 1, 1, 5), image_of(regions), coordinate_transformation_mode=coordinates(aligned),
            **rest)
  example (x: f32[2, 2, 6, m], r: f32[n, 5] in 0..1.9) =>
    MMCVRoiAlign(x, Add(r, [0, -1, -1, 1, 1]), output_height=2, output_width=3, spatial_scale=3.0)

# The regions of other levels are emptied, so that they take no samples where the size sets how many.
define pooled_where(is_here, x, corners, images, aligned, height, width, ratio)
  let     pooled = RoiAlign(tensor(x, f32), Where(is_here, corners, 0), images, output_height=height,
                     output_width=width, sampling_ratio=ratio, coordinate_transformation_mode=coordinates(aligned))
  gives   Where(Unsqueeze(is_here, [2, 3]), tensor(pooled, dtype(x)), 0)

# From whether each region is too large for each level but the last, whether it belongs to each level.
define levels_of(beyond)
  gives   [Not(beyond[0]), *[And(low, Not(high)) for low, high in zip(beyond[:-1], beyond[1:])], beyond[-1]]

define area(sides) gives Mul(sliced(sides, 1, 0, 1), sliced(sides, 1, 1, 2))

# Each level takes regions of twice the size of the one before.
define levels_by_size(sides, finest, count)
  let     size = Add(Div(Sqrt(Max(area(sides), 0)), finest), 1e-6)
  gives   levels_of([GreaterOrEqual(size, 2 ** level) for level in range(1, count)])
            if count > 1 else [Greater(size, 0)]

operator MMCVMultiLevelRoiAlign(regions, *levels, output_height=7, output_width=7, pool_mode=1, sampling_ratio=2,
  roi_scale_factor=-1.0, finest_scale=56, featmap_strides=none, aligned=0)
legalize multi_level_roi_align "A RoiAlign on each level, of the regions whose size belongs there."
  match   MMCVMultiLevelRoiAlign(regions: _[_, 5], *levels, output_height=height, output_width=width,
            pool_mode=averages, sampling_ratio=ratio, roi_scale_factor=factor, finest_scale=finest,
            featmap_strides=strides, aligned=aligned)
  when    averages != 0 else "only its average is supported"
  when    len(strides) >= len(levels) else "it needs a stride for each level"
  let     low, high = [sliced(tensor(regions, f32), 1, at, at + 2) for at in [1, 3]]
  let     belongs = levels_by_size(Sub(high, low), finest, len(levels))
  let     centre  = Mul(Add(low, high), 0.5)
  let     half    = Sub(Mul(Add(Sub(high, low), 1), factor / 2), 0.5)
  let     start, end = [Sub(centre, half), Add(centre, half)] if factor > 0 else [low, high]
  let     corners = Concat(start, Max(start, end), axis=1)
  rewrite Sum(*[pooled_where(here, x, Mul(corners, 1 / stride), image_of(regions), aligned, height, width, ratio)
                for here, x, stride in zip(belongs, levels, strides[:len(levels)])])
  example for ratio in [0, 2] (r: f32[n, 5] in 0..1.9, a: f32[2, 2, 8, 8], b: f32[2, 2, 4, 4]) =>
    MMCVMultiLevelRoiAlign(Mul(r, [1, 2, 2, 8, 8]), a, b, output_height=2, output_width=3, sampling_ratio=ratio,
      finest_scale=3, featmap_strides=[2.0, 4.0], aligned=1, roi_scale_factor=1.0 + ratio)

# In the pixels of a level, as RoiAlign's `half_pixel` wants them. An empty region is still sampled once.
define on_level(x, low, high, transform, bins, ratio)
  let     sizes = tensor(reversed(shape(x)[2:]), f32)
  let     start, end = [Mul(low, sizes), Mul(high, sizes)]
  let     shift = Sub(0.5, Div(Sub(end, start), 2 * bins * ratio)) if transform == 0 else 0.5 if transform == 1 else 0
  let     last  = Add(end, shift)
  gives   Concat(Min(Add(start, shift), Sub(last, Mul(Add(Abs(last), 1), 2.0 ** -22))), last, axis=1)

operator PyramidROIAlign_TRT(regions, *levels, fpn_scale=224, pooled_size=7, image_size=[1024, 1024], sampling_ratio=0,
  roi_coords_absolute=1, roi_coords_swap=0, roi_coords_plusone=0, roi_coords_transform=2, legacy=0,
  plugin_version="1", plugin_namespace="")
legalize pyramid_roi_align "A RoiAlign on each level, of the regions whose size belongs there."
  match   y @ PyramidROIAlign_TRT(regions: _[batch, count, 4], *levels, fpn_scale=scale, pooled_size=bins,
            image_size=image, sampling_ratio=ratio, roi_coords_absolute=in_pixels, roi_coords_swap=swapped,
            roi_coords_plusone=plus_one, roi_coords_transform=transform, plugin_version=_, plugin_namespace=_)
  when    len(levels) == 4 else "it needs four levels"
  when    transform in [1, 2] or transform == 0 and ratio > 0 else "this roi_coords_transform is not supported"
  let     flat    = reshaped(tensor(regions, f32), [batch * count, 4])
  let     ends    = [Gather(flat, [at + 1, at] if swapped != 0 else [at, at + 1], axis=1) for at in [0, 2]]
  let     a, b    = [Clip(Div(end, reversed(image)) if in_pixels != 0 else end, 0, 1) for end in ends]
  let     low, high = [Min(a, b), Max(a, b)]
  let     size    = area(Add(Sub(high, low), [plus_one / side for side in reversed(image)]))
  let     belongs = levels_of([Greater(size, scale ** 2 / product(image) * times) for times in [0.25, 1, 4]])
  let     images  = reshaped(Expand(positions(batch, 0, 2), [batch, count]), [batch * count])
  rewrite reshaped(Sum(*[pooled_where(here, x, on_level(x, low, high, transform, bins, ratio), images, 1, bins, bins,
            ratio)
                         for here, x in zip(belongs, levels)]), shape(y))
  example for transform, ratio in [[0, 2], [1, 1], [2, 0]] (r: f32[n, 9, 4] in -4..20, a: f32[n, 2, 8, 6], b: f32[n,
    2, 4, 3]) =>
    PyramidROIAlign_TRT(r, a, b, Neg(a), Neg(b), fpn_scale=4, pooled_size=2, image_size=[16, 12],
      roi_coords_transform=transform, sampling_ratio=ratio, roi_coords_swap=ratio % 2, roi_coords_plusone=ratio // 2)

# Tensors are [region, row, sample, column, sample].
define offsets(length, bins, ratio, axis)
  let     steps = Add(tensor(positions(bins, axis, 5), f32), Div(Add(tensor(positions(ratio, axis + 1, 5), f32), 0.5),
            ratio))
  gives   Mul(Sub(Div(steps, bins), 0.5), length)

operator MMCVRoIAlignRotated(x, regions, output_height=1, output_width=1, spatial_scale=1.0, sampling_ratio=0,
  aligned=1, clockwise=0)
legalize rotated_roi_align "Turn each bin's samples about the region's centre, and gather the pixels around them."
  match   MMCVRoIAlignRotated(map: _[_, _, height, width], regions: _[_, 6], output_height=rows, output_width=columns,
            spatial_scale=scale, sampling_ratio=ratio, aligned=aligned, clockwise=clockwise)
  when    ratio > 0 else "it needs a fixed sampling_ratio"
  let     cx, cy, w, h, angle = [along(Gather(tensor(regions, f32), at, axis=1), 0, 5) for at in range(1, 6)]
  let     tall, wide = [Mul(side, scale) if aligned != 0 else Max(Mul(side, scale), 1) for side in [h, w]]
  let     dy, dx   = [offsets(tall, rows, ratio, 1), offsets(wide, columns, ratio, 3)]
  let     cos, sin = [Cos(angle), Sin(Neg(angle) if clockwise != 0 else angle)]
  let     y = Add(Sub(Mul(dy, cos), Mul(dx, sin)), Sub(Mul(cy, scale), 0.5 if aligned != 0 else 0))
  let     x = Add(Add(Mul(dy, sin), Mul(dx, cos)), Sub(Mul(cx, scale), 0.5 if aligned != 0 else 0))
  let     misses  = Or(Or(Less(y, -1), Greater(y, height)), Or(Less(x, -1), Greater(x, width)))
  let     samples = bilinear(pixel_rows(map), along(Mul(image_of(regions), height * width), 0, 5), height, width,
                      Max(Min(y, height - 1), 0), Max(Min(x, width - 1), 0), Where(misses, 0.0, 1.0))
  rewrite Transpose(ReduceMean(samples, [2, 4], keepdims=0), perm=[0, 3, 1, 2])
  example for flag in [0, 1] (x: f32[2, 2, 6, m], r: f32[n, 6] in 0..1.9) => MMCVRoIAlignRotated(x, r,
    output_height=2, output_width=3, spatial_scale=3.0, sampling_ratio=2, aligned=flag, clockwise=flag)

operator MMCVMultiLevelRotatedRoiAlign(regions, *levels, output_height=7, output_width=7, clockwise=0, sampling_ratio=2,
  roi_scale_factor=-1.0, finest_scale=56, featmap_strides=none, aligned=0)
legalize multi_level_rotated_roi_align "MMCVRoIAlignRotated on each level, with sides of a pixel at least."
  match   MMCVMultiLevelRotatedRoiAlign(regions: _[_, 6], *levels, output_height=height, output_width=width,
            clockwise=clockwise, sampling_ratio=ratio, roi_scale_factor=factor, finest_scale=finest,
            featmap_strides=strides, aligned=aligned)
  when    len(strides) >= len(levels) else "it needs a stride for each level"
  let     start, sides, angle = [sliced(tensor(regions, f32), 1, at, end) for at, end in [[0, 3], [3, 5], [5, 6]]]
  let     grown = Mul(sides, factor if factor > 0 else 1)
  rewrite Sum(*[Where(Unsqueeze(here, [2, 3]), MMCVRoIAlignRotated(x, Concat(start, Max(grown, stride), angle, axis=1),
                  output_height=height, output_width=width, spatial_scale=1 / stride, sampling_ratio=ratio,
                  aligned=aligned, clockwise=clockwise), 0)
                for here, x, stride in zip(levels_by_size(sides, finest, len(levels)), levels, strides[:len(levels)])])
  example (r: f32[n, 6] in 0..1.9, a: f32[2, 2, 8, 8], b: f32[2, 2, 4, 4]) =>
    MMCVMultiLevelRotatedRoiAlign(Mul(r, [1, 8, 8, 6, 6, 2]), a, b, output_height=2, output_width=3, finest_scale=3,
      featmap_strides=[2.0, 4.0], aligned=1, roi_scale_factor=1.2, clockwise=1)

# Tensors are [image, region, row, column].
define spread(regions, axis, size, count)
  let     low, high = [Unsqueeze(sliced(regions, 2, at, at + 1), [3]) for at in [axis, axis + 2]]
  gives   Add(Mul(low, size - 1), Mul(tensor(positions(count, 2 + axis, 4), f32),
            divided(Mul(Sub(high, low), size - 1), tensor(count - 1, f32)))) if count > 1
          else Mul(Mul(Add(low, high), 0.5), size - 1)

operator CropAndResize(x, regions, crop_height=1, crop_width=1, plugin_version="1", plugin_namespace="")
operator CropAndResizeDynamic(x, regions, crop_height=1, crop_width=1, plugin_version="1", plugin_namespace="")
legalize crop_and_resize "Gather the pixels around evenly spread points of each region. A point outside gives 0."
  for     Op in [CropAndResize, CropAndResizeDynamic]
  match   Op(map: _[batch, _, height, width], given: _[_, count, ...], crop_height=rows, crop_width=columns, **lookup)
  let     regions = reshaped(tensor(given, f32), [batch, count, 4])
  let     y, x    = [spread(regions, 0, height, rows), spread(regions, 1, width, columns)]
  let     misses  = Or(Or(Less(y, 0), Greater(y, height - 1)), Or(Less(x, 0), Greater(x, width - 1)))
  let     first   = Mul(positions(batch, 0, 4), height * width)
  rewrite Transpose(bilinear(pixel_rows(map), first, height, width, y, x, Where(misses, 0.0, 1.0)), perm=[0, 1, 4, 2,
            3])
  example for rows in [1, 3] (x: f32[n, 2, 6, m], r: f32[n, 3, 4, 1] in -0.2..1.2) =>
    Op(x, r, crop_height=rows, crop_width=2)

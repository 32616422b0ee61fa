# The shapes that benchmarks/ measures, in bfloat16.

# One layer, each shape both contiguous and channels_last: ResNet-50's activations for 32 and 256
# images of 224 x 224, and for 2 of 800 x 1344.
batch_norm:
  - [32, 64, 112, 112]
  - [32, 256, 56, 56]
  - [32, 512, 28, 28]
  - [32, 1024, 14, 14]
  - [32, 2048, 7, 7]
  - [2, 256, 200, 336]
  - [2, 256, 25, 42]
  - [256, 256, 56, 56]

# The same, with few or odd channels and odd planes. They are reported apart.
batch_norm_awkward:
  - [32, 3, 224, 224]
  - [32, 65, 56, 56]
  - [8, 96, 129, 129]
  - [256, 512, 4, 4]

# Padded sequences: batch, channels and length. The second's length isn't whole vectors.
batch_norm_masked:
  - [32, 512, 1000]
  - [32, 512, 997]

# Rows and width: from attention heads to the widest models and beyond.
row_norm:
  - [262144, 128]
  - [16384, 768]
  - [32768, 1024]
  - [16384, 4096]
  - [8192, 5120]
  - [4096, 16384]
  - [1024, 65536]

# One step of decoding. It is reported apart.
row_norm_small:
  - [16, 4096]

# Samples, tokens and width, as in DiT-XL and Flux.
row_norm_modulated:
  - [32, 1024, 1152]
  - [4, 4096, 3072]

# A gate over a whole row, and over each head as in Qwen3-Next.
row_norm_gated:
  - [16384, 4096]
  - [524288, 128]

# A gate that comes first, as in Mamba2: over a whole row, and over 8 groups.
row_norm_gate_first:
  - [16384, 4096]

# The widths at which compiled blocks try our kernels against torch's operators.
row_norm_compiled: [[768], [2048], [4096], [5120], [8192], [16384]]
row_norm_compiled_modulated: [[1152], [3072]]
row_norm_compiled_gated: [[128], [4096]]

# Each is also measured at ten times its size along one axis after another.
batch_norm_scaling:
  - [32, 128, 56, 56]
row_norm_scaling:
  - [8192, 2048]

# The model's input, for the table of memory_efficient.
resnet50:
  - [256, 3, 224, 224]

# GroupNorm with 32 groups, each shape both contiguous and channels_last: the activations of
# diffusion UNets, a VAE, a detection head and a 3D UNet.
group_norm:
  - [16, 320, 64, 64]
  - [16, 640, 32, 32]
  - [16, 1280, 16, 16]
  - [16, 1280, 8, 8]
  - [2, 128, 512, 512]
  - [4, 512, 64, 64]
  - [2, 256, 200, 336]
  - [2, 32, 128, 128, 128]

# For InstanceNorm, scale and shift, a float32 output and one group. They are reported apart.
group_norm_forms:
  - [16, 320, 64, 64]

# Planes that are no multiple of a vector, the last as in a 2-D input. They are reported apart too.
group_norm_awkward:
  - [32, 2048, 7, 7]
  - [8192, 2048, 1, 1]

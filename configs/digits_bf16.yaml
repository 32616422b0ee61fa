# The digits run under bfloat16 autocast in channels_last, as large CNNs are trained.
precision: bfloat16
channels_last: true
decay_norms_and_biases: false
fuse: true
cuda_graphs: true

# A small residual CNN on scikit-learn's handwritten digits. docs/training.md lists the keys.
epochs: 8
batch_size: 16 # images a rank
lr: 0.1
weight_decay: 0.0005
decay_norms_and_biases: false
width: 32
precision: float32
channels_last: false
seed: 0
fuse: true
cuda_graphs: true # no effect on the CPU

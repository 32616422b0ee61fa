# A small vision transformer on the digits, through the fused residual add and LayerNorm.
model: transformer
epochs: 15
batch_size: 32
lr: 0.003
weight_decay: 0.05
decay_norms_and_biases: false
width: 64
memory_efficient: true
cuda_graphs: true

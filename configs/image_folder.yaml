# ResNet-50 from random weights, on a folder with a sub-folder for each class. For example:
#   torchrun --standalone --nproc-per-node 8 launch/train.py configs/image_folder.yaml data=photos
# docs/training.md lists the keys.
data: data/train
# validation_data: data/val # without it, a share of each class is held out
held_out: 0.2
image_size: 224
workers: 4 # a rank

model: torchvision/resnet50 # or, for one, timm/efficientnet_b0
norm: syncnorm # torch or local, to compare
group_size: node # share statistics within each machine
precision: bfloat16
channels_last: true
fuse: true
exchange: auto # or peer, once `syncnorm check` has passed on your GPUs
cuda_graphs: true
compile: false

epochs: 90
batch_size: 32 # images a rank
optimiser: sgd
lr: 0.1
weight_decay: 1e-4
decay_norms_and_biases: false

output: runs/resnet50 # the same command resumes from here
checkpoint_every: 1000 # steps

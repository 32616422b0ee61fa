# A pretrained ResNet-18, fine-tuned on a folder with a sub-folder for each class. For example:
#   torchrun --standalone --nproc-per-node 2 launch/train.py configs/fine_tune.yaml data=photos
# docs/training.md lists the keys.
data: data/train
model: timm/resnet18.a1_in1k # the weights' name on the Hugging Face hub

precision: bfloat16 # float32 is faster on most CPUs
channels_last: true
fuse: true
cuda_graphs: true

epochs: 10
batch_size: 16 # images a rank
optimiser: adamw
lr: 0.003
weight_decay: 0.05
decay_norms_and_biases: false

output: runs/fine_tune # the same command resumes from here

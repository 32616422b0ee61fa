# The tables of benchmarks/model_steps.py: each has its default variants and its models.
# benchmarks/architectures.py explains a model's fields, and benchmarks/variants.py the variants.

batch_norm:
  variants:
    [no_norm, torch, torch_sync, collective, peer, local, torch_compiled, collective_compiled]
  models:
    resnet50_b32: {library: torchvision, name: resnet50, inputs: [[32, 3, 224, 224]]}
    resnet50_b128: {library: torchvision, name: resnet50, inputs: [[128, 3, 224, 224]]}
    mobilenet_v2_b128: {library: torchvision, name: mobilenet_v2, inputs: [[128, 3, 224, 224]]}
    efficientnet_b0_b128: {library: timm, name: efficientnet_b0, inputs: [[128, 3, 224, 224]]}
    deeplabv3_b4:
      library: torchvision
      name: deeplabv3_resnet50
      options: {weights_backbone: null}
      inputs: [[4, 3, 512, 512]]

# These steps include DistributedDataParallel and an optimiser.
graphed:
  data_parallel: true
  variants: [torch_sync, torch_sync_graphed, collective, collective_graphed]
  models:
    resnet50_b32_ddp: {library: torchvision, name: resnet50, inputs: [[32, 3, 224, 224]]}

# The same, with the options that spare DDP's host time.
graphed_lean:
  data_parallel: true
  ddp_options: {broadcast_buffers: false, gradient_as_bucket_view: true}
  variants: [torch_sync, torch_sync_graphed, collective_graphed]
  models:
    resnet50_b32_lean_ddp: {library: torchvision, name: resnet50, inputs: [[32, 3, 224, 224]]}

group_norms:
  variants: [no_norm, torch, collective, autocast, torch_compiled, autocast_compiled]
  models:
    vae_decoder_b2:
      library: diffusers
      name: AutoencoderKL
      options:
        block_out_channels: [128, 256, 512, 512]
        layers_per_block: 2
        down_block_types:
          [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
        up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
      part: decoder
      inputs: [[2, 4, 32, 32]]
    unet_b32:
      library: diffusers
      name: UNet2DModel
      options:
        block_out_channels: [128, 256, 512]
        layers_per_block: 1
        down_block_types: [DownBlock2D, DownBlock2D, DownBlock2D]
        up_block_types: [UpBlock2D, UpBlock2D, UpBlock2D]
      inputs: [[32, 3, 64, 64], [32]]

other_norms:
  variants: [no_norm, torch, autocast, torch_compiled, autocast_compiled]
  models:
    convnext_tiny_b64: {library: timm, name: convnext_tiny, inputs: [[64, 3, 224, 224]]}
    vit_base_b64: {library: timm, name: vit_base_patch16_224, inputs: [[64, 3, 224, 224]]}
    bert_32x512:
      library: transformers
      name: BertModel
      options: {num_hidden_layers: 8}
      inputs: [[32, 512]]
    llama_4x2048:
      library: transformers
      name: LlamaModel
      options: &decoder
        hidden_size: 2048
        intermediate_size: 8192
        num_attention_heads: 32
        num_key_value_heads: 8
        num_hidden_layers: 8
        vocab_size: 32000
        use_cache: false
      dtype: bfloat16
      inputs: [[4, 2048]]
    qwen3_4x2048:
      library: transformers
      name: Qwen3Model
      options: {<<: *decoder, hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16}
      dtype: bfloat16
      inputs: [[4, 2048]]
    dit_b16:
      library: diffusers
      name: DiTTransformer2DModel
      options: {num_layers: 6, sample_size: 64}
      inputs: [[16, 4, 64, 64], [16], [16]]

# What fusing is worth with drop-path, and with frozen batch norms.
extras:
  by_default: false
  variants: [no_norm, torch, unfused, collective]
  models:
    timm_resnet50_b128: {library: timm, name: resnet50, inputs: [[128, 3, 224, 224]]}
    drop_path_resnet50_b128:
      library: timm
      name: resnet50
      options: {drop_path_rate: 0.05}
      inputs: [[128, 3, 224, 224]]
    frozen_resnet50_b2:
      library: torchvision
      name: resnet_fpn_backbone
      options: {backbone_name: resnet50, weights: null}
      part: body
      inputs: [[2, 3, 800, 1344]]

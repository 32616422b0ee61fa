# The models of benchmarks/fusion_survey.py: one or two of each widely trained family with batch
# norms, listed without regard to what fuses. benchmarks/architectures.py explains the fields.

torchvision:
  resnet18:
  resnet50:
  resnext50_32x4d:
  vgg16_bn:
  densenet121:
  googlenet: {options: {init_weights: false}}
  inception_v3: {options: {init_weights: false, aux_logits: false}, inputs: [[4, 3, 107, 107]]}
  mobilenet_v2:
  mobilenet_v3_large:
  mnasnet1_0:
  shufflenet_v2_x1_0:
  efficientnet_b0:
  efficientnet_v2_s:
  regnet_y_800mf:
  deeplabv3_resnet50: {options: {weights_backbone: null}}
  lraspp_mobilenet_v3_large: {options: {weights_backbone: null}}
  r3d_18: {inputs: [[2, 3, 4, 32, 32]]}
  r2plus1d_18: {inputs: [[2, 3, 4, 32, 32]]}
  # The detectors' backbones, whose norms are frozen.
  resnet_fpn_backbone: {options: {backbone_name: resnet50, weights: null}}
  mobilenet_backbone: {options: {backbone_name: mobilenet_v3_large, weights: null, fpn: true}}

timm:
  resnet50:
  resnet50_drop_path: {name: resnet50, options: {drop_path_rate: 0.05}}
  seresnext26d_32x4d:
  resnetv2_50:
  res2net50_26w_4s:
  resnest26d:
  tf_efficientnet_b0: {options: {drop_path_rate: 0.2}}
  efficientnetv2_rw_t:
  mobilenetv3_large_100:
  mobilenetv4_conv_small:
  ghostnet_100:
  rexnet_100:
  regnety_016:
  cspdarknet53:
  hrnet_w18_small_v2:
  dla34:
  ese_vovnet19b_dw:
  legacy_xception:
  inception_resnet_v2: {inputs: [[4, 3, 107, 107]]}
  repvgg_a0:
  hgnetv2_b0:
  mobilevit_xs:
  fastvit_t8:
  efficientvit_b0:
  levit_128s: {inputs: [[4, 3, 224, 224]]}
  coatnet_nano_rw_224: {inputs: [[2, 3, 224, 224]]}

transformers:
  ResNetModel:
  RegNetModel:
  MobileNetV1Model:
  MobileNetV2Model:
  MobileViTModel:
  EfficientNetModel: {options: {width_coefficient: 1.0, depth_coefficient: 1.0, hidden_dim: 1280}}
  SegformerForSemanticSegmentation:
  UperNetForSemanticSegmentation:
  # These two have frozen backbones.
  DetrModel: {options: {backbone_config: {model_type: resnet, out_features: [stage4]}}}
  RTDetrModel: {options: {num_queries: 20}}

mmcv:
  darknet: {options: {activation: LeakyReLU}}
  darknet_silu: {name: darknet, options: {activation: SiLU}}
  mobilenet: {options: {activation: ReLU6}}
  segmenter: {options: {activation: ReLU}}

# Presets for --config. The keys are flags, and the command line overrides them.
# A YAML file of your own contains just the `flag: value` lines, with no preset name above them.

# A half-width ResNet-18 that a CPU can train. docs/benchmarks.md has its result.
cifar10:
  data: cifar10
  model: resnet18
  stem: pooled
  width: 32
  epoch: 10
  micro-batch-size: 64
  lr: 0.1
  warmup-epoch: 1.5
  weight-decay: 5e-4
  label-smoothing: 0.1

# Graphcore's ResNet-50 recipe. Never trained to the end here.
resnet50:
  data: imagenet
  model: resnet50
  epoch: 100
  micro-batch-size: 36
  global-batch-size: 16416
  optimizer: sgd
  lr: 2.0
  momentum: 0.9
  lr-schedule: cosine
  warmup-epoch: 5
  weight-decay: 1e-4
  label-smoothing: 0.1

# torchvision's V2 recipe, for which it reports 80.858%. Never trained to the end here.
# This leaves out its smaller training crop and its repeated augmentation, and it updates the
# EMA at every step, with a decay of our own choice.
torchvision-v2:
  data: imagenet
  model: resnet50
  epoch: 600
  micro-batch-size: 128
  global-batch-size: 1024
  lr: 0.5
  momentum: 0.9
  lr-schedule: cosine
  warmup-epoch: 5
  weight-decay: 2e-5
  label-smoothing: 0.1
  mixup-alpha: 0.2
  cutmix-alpha: 1.0
  trivial-augment: true
  random-erasing: 0.1
  ema-decay: 0.99997
  val-resize-size: 232

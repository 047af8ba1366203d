# The layer-norm sweep for W&B's own agents. From the top of the checkout:
#   wandb sweep --project trackdiag sweeps/layer_norm.yaml
#   wandb agent <the id that it prints>
program: train_example.py
method: grid
metric:
  name: val/accuracy
  goal: maximize
parameters:
  norm.placement:
    values: ["none", pre, post]
  norm.kind:
    values: [layer, rms]
  norm.affine:
    values: [true, false]
  seed:
    values: [0, 1, 2]
command:
  - ${env}
  - python
  - ${program}
  - ${args_no_hyphens}

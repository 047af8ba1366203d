# @package _global_
# Your own model, data and loss. Add their arguments with +, as in +task.model.width=128.
task:
  _target_: trackdiag.training.Supervised
  batch_size: 64
  model:
    _target_: ???
  data:
    _target_: ???
  loss:
    _target_: torch.nn.CrossEntropyLoss

# @package _global_
# An MLP predicts one column of a table from the others: task=csv task.path=houses.csv task.target=price
task:
  _target_: trackdiag.training.table.task.Table
  path: ???
  target: ???
  kind: auto # auto, classification, regression
  drop: [] # columns to leave out
  categorical: [] # columns to treat as categories, whatever they hold
  validation: 0.2 # the share of the rows that is held out
  width: 64
  depth: 2
  batch_size: 64
  read: {} # arguments of pandas.read_csv: +task.read.skiprows=2

steps: 600
optimizer:
  lr: 3.0e-3
schedule:
  decay_steps: 600

- id: torchmend
  name: torchmend check
  description: Report .data accesses and placeholder loops in PyTorch code.
  entry: torchmend check
  language: python
  types_or: [python, jupyter]
  require_serial: true
- id: torchmend-fix
  name: torchmend fix
  description: Apply the safe fixes and repairs.
  entry: torchmend fix --yes
  language: python
  types_or: [python, jupyter]
  require_serial: true

- id: kvcompat-migrate
  name: kvcompat-migrate
  description: Rewrite KV-cache code written for old transformers releases.
  entry: kvcompat-migrate
  language: python
  types_or: [python, jupyter]
  # One run must see all the files, since a class and the code that builds it change together.
  require_serial: true

defaults:
  - /debug/tiny/model/qtransformer@_here_

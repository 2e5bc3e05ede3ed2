defaults:
  - /debug/tiny/model/tdmpc2@_here_

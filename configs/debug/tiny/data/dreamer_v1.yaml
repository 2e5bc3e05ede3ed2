defaults:
  - /debug/tiny/data/dreamer@_here_
  - _self_

burst: 3

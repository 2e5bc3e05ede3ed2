# One body with two rewards, so that only the task's id tells a policy what to do.
tasks:
  - {id: dmc/pendulum-swingup, action_repeat: 4}
  - {id: dmc/pendulum-spin, action_repeat: 4}

# Three small dm_control tasks of different shapes. A task's id is its position.
tasks:
  - {id: dmc/cartpole-swingup, action_repeat: 4}
  - {id: dmc/point_mass-easy, action_repeat: 8}
  - {id: dmc/pendulum-spin, action_repeat: 4}

generated_steps: 600
length: 4

generated_steps: 600

dataset: ${env.id}-random-local
generated_steps: 800

width: 16
layers: 1
heads: 2
bins: 8
history: 2
text_encoder: words

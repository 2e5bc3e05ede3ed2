width: 16

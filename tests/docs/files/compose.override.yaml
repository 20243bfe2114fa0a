services:
  train:
    environment:
      EPOCHS: "3"

services:
  train:
    build:
      context: .
      shm_size: 8g

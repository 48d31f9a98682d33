# Laid over compose.yaml, this builds the CUDA image and gives it a GPU.
services:
  lorakeet:
    image: lorakeet
    build:
      args:
        DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

# Lorakeet on a Ray cluster, with autoscaling:  serve deploy deploy/serve.yaml
# Every node needs lorakeet[ray,s3], the store's credentials, LORAKEET_API_KEY and LORAKEET_ADMIN_KEY in the
# environment that Ray starts in. See docs/scaling.md.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: lorakeet
    route_prefix: /
    import_path: lorakeet.cluster.application:build
    args: # any option of `lorakeet serve`, with _ for -
      model: openai-community/gpt2
      store: s3://my-bucket/adapters
      device: cuda
    deployments:
      - name: Replica
        ray_actor_options:
          num_gpus: 1
          num_cpus: 2 # the engine's process and the HTTP process
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 128 # half a batch, which leaves room while a new replica loads
          upscale_delay_s: 15
          downscale_delay_s: 600
      - name: Ingress
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 128

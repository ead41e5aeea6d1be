# warmpix on KubeRay: four shards, one on each GPU pod. See docs/scaling.md.
#
#   docker build -t REGISTRY/warmpix-ray -f deploy/Dockerfile . && docker push REGISTRY/warmpix-ray
#   kubectl create secret generic warmpix --from-literal=api-key="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/rayservice.yaml    # after naming the image below
#
# The API is then at warmpix-api:8080. Serve's proxy, at warmpix-serve-svc:8000, is far slower.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmpix
spec:
  # By default, a changed image starts a second cluster, which would wait for four more GPUs.
  upgradeStrategy: {type: None}
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: warmpix
        import_path: warmpix.cluster.deploy:build
        route_prefix: /
        args:
          shards: 4
          replicas: 8
          replica_cpus: 1
          ingress: direct
          host: 0.0.0.0
          port: 8080
          device: cuda
          cache_size: 64GiB
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image warmpix-ray
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Images cost less inside Ray's messages than through its object store.
                - {name: RAY_max_direct_call_object_size, value: "16777216"}
                - {name: RAY_task_rpc_inlined_bytes_limit, value: "67108864"}
                - name: WARMPIX_API_KEY
                  valueFrom: {secretKeyRef: {name: warmpix, key: api-key}}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {app: warmpix}
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: direct, containerPort: 8080}
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
---
# KubeRay counts a worker as ready only while Serve's proxy runs there, which takes a replica.
apiVersion: v1
kind: Service
metadata:
  name: warmpix-api  # a Service named warmpix would set WARMPIX_PORT in every pod
spec:
  selector: {app: warmpix}
  ports:
    - {name: http, port: 8080, targetPort: direct}

# Pods that share a node's cards, and wait for room in its ledger. The cap comes from a patch, before they first start:
#
#   gpu-share show --env-file env.example --format kubernetes --program ocr > gpu-share.yaml
#   kubectl apply -f ledger.yaml
#   kubectl patch --local -f ocr.yaml --patch-file gpu-share.yaml -o yaml > capped.yaml && kubectl apply -f capped.yaml
#
# Several pods get one card only if NVIDIA's device plugin is set to time-slicing, which does not divide its memory.
# The ledger is a hostPath, which the namespace's Pod Security level must allow.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ocr
spec:
  replicas: 3
  selector:
    matchLabels: {app: ocr}
  template:
    metadata:
      labels: {app: ocr}
    spec:
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
      containers:
        - name: ocr
          image: registry.example.com/ocr:1 # your server, with gpu-share installed
          command: [gpu-share, run, --, /opt/ocr/bin/serve]
          resources:
            limits:
              nvidia.com/gpu: 1

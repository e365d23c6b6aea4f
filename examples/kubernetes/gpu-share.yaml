# Written by `gpu-share show --format kubernetes`, for `kubectl patch --patch-file`.
spec:
  template:
    spec:
      containers:
        - name: ocr
          env:
            - name: GPU_SHARE_JOB_LIMIT
              value: "3GiB"
            - name: GPU_SHARE_HOST_MEMORY_LIMIT
              value: "4GiB"
            - name: GPU_SHARE_STRICT
              value: 'true'
            - name: GPU_SHARE_REQUIRE_GPU
              value: 'true'
            - name: GPU_SHARE_RESERVE
              value: 'true'
            - name: GPU_SHARE_LABEL
              value: ocr
            - name: GPU_SHARE_STATE_DIR
              value: /var/lib/gpu-share
          volumeMounts:
            - name: gpu-share-ledger
              mountPath: /var/lib/gpu-share
          resources:
            limits:
              memory: "4Gi"
      volumes:
        - name: gpu-share-ledger
          hostPath:
            path: /tmp/gpu-share
            type: Directory

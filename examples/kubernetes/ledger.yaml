# Makes the ledger's folder on every node, writable by every user. Pods that mount it start once it is there.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-share-ledger
spec:
  selector:
    matchLabels: {app: gpu-share-ledger}
  template:
    metadata:
      labels: {app: gpu-share-ledger}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      terminationGracePeriodSeconds: 0
      containers:
        - name: ledger
          image: busybox:1.37
          # The hourly chmod also keeps the folder from being aged out of /tmp.
          command: [sh, -c, "while chmod 1777 /ledger; do sleep 3600; done"]
          resources:
            limits: {memory: 16Mi}
          volumeMounts:
            - {name: ledger, mountPath: /ledger}
      volumes:
        - name: ledger
          hostPath: {path: /tmp/gpu-share, type: DirectoryOrCreate}

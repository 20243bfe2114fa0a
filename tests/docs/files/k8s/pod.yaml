apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  containers:
    - name: train
      image: my-trainer
      volumeMounts:
        - { name: shm, mountPath: /dev/shm }
  volumes:
    - { name: shm, emptyDir: {} }

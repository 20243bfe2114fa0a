shmSize: 512m

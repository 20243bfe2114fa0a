from shmharness.cli import main

main()

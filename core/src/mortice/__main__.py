from mortice.cli import main

main()

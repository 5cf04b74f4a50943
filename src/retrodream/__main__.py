from retrodream.cli import main

main()

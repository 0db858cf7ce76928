from fxq.cli import main

main()

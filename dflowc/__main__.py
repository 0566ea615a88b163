from dflowc._cli import main

main()

"""How values look in the files of `dflowc run` and in the bodies of `dflowc serve`."""

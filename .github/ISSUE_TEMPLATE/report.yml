name: A bug, or figures from your card
description: A wrong result, a slow program, a failure, or how voltur runs on a V100 or a T4.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: >-
        The command or a short program, what you expected, and what you got. Leave this empty if you
        only send figures.
  - type: textarea
    id: bench
    attributes:
      label: The last lines of `voltur bench`
      description: >-
        Paste the block that it ends with. `voltur bench program Evoformer` is a shorter run.
  - type: textarea
    id: doctor
    attributes:
      label: The output of `voltur doctor`
      description: It shows some paths on your machine, which you may remove.
      render: text
  - type: textarea
    id: check
    attributes:
      label: For a wrong result or a slow program
      description: >-
        The end of `voltur check`, and the tables of `voltur run --verify` or `voltur run --explain`.
      render: text

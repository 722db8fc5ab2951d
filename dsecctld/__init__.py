"""The controller: the API, identity, the database and the links to nodes.

`routes.py` names the file behind each route. A handler feeds an event to the scheduler and hands
its decisions to `journal.py`, which commits them in batches and only then lets anyone hear of them.
`links.py` does the same for what nodes report, and `recovery.py` rebuilds memory at start.

    Taking work      submit, create, interactive, update; checked by vetting, sizes, standing,
                     room, dependencies and keys; once, by idempotency
    Steering it      steer, pause, revive, drain, quiesce
    Telling of it    listing, history, sandboxes, progress, output, task_info, nodes, monitoring
    Who is calling   identity, tokens, tickets, enrolment, worker_tasks, selection, `projects/`
    Nodes            links, dispatch, peers, watchdog, `burst/`
    State            controller, jobs, journal, batch, stored, usage, standby, `db/`

`images/` has all about stacks, `timers/` what goes by the clock, and `dashboard/` the page.
`ingress/` is a program of its own.
"""

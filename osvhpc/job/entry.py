"""Run by path to start one of a job's processes. `-I -S` then spares it Python's set-up."""

import os
import sys


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path = [path for path in sys.path if path != os.path.realpath(here)]
    sys.path.append(os.path.dirname(os.path.dirname(here)))
    role, *arguments = sys.argv[1:]
    if role == "rank" and arguments[1:2] == ["exec"] and os.path.basename(arguments[0]) == "osvhpc":
        os.execvp(arguments[0], arguments)  # the user has placed a rank proxy by hand
    elif role == "rank":
        from osvhpc.job.proxy import rank_proxy

        rank_proxy.run_under_mpirun(arguments)
    elif role in ("script", "daemon"):
        from osvhpc.job.proxy import rank_proxy

        rank_proxy.run(arguments, None, [], role=role)
    elif role == "rsh":
        from osvhpc.job.leader import rsh

        rsh.main(arguments)
    else:
        from osvhpc.job.agent import main as agent

        if role == "agent":
            agent.for_launch(arguments[0])
        else:
            agent.for_job(*arguments)


if __name__ == "__main__":
    main()

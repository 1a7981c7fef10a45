"""A mock of PopDist. poprun wraps mpirun, so the tests use horovodrun and its variables."""

import os

from poptorch import Options

initialised = []


def isPopdistEnvSet():
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def init():
    initialised.append(True)


def getInstanceIndex():
    assert initialised, "call popdist.init() first"
    return Options().Distributed.processId


def getNumInstances():
    return Options().Distributed.numProcesses


def getNumTotalReplicas():
    return int(os.environ["POPDIST_NUM_TOTAL_REPLICAS"])

import poptorch

from . import getNumInstances, getNumTotalReplicas


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica=None):
        super().__init__()
        self.replication_factor = getNumTotalReplicas() // getNumInstances()

    def replicationFactor(self, replication_factor):
        raise poptorch.Error("poprun has set the replicas")

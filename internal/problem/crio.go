package problem

// CRIO is a node whose pods run on CRI-O, which mpshare doesn't serve.
var CRIO = Kind{"crio-unsupported", Failure, "run this node's pods on containerd"}

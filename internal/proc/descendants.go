package proc

import "github.com/prometheus/procfs"

// Descendants lists the process's live descendants, each before its children. It passes over one that is stuck, and so over its children.
func (id ID) Descendants() []ID {
	all, _ := procfs.AllProcs() // With no list, none is known.
	children := map[int][]ID{}
	for _, p := range all {
		if info, err := Lookup(p.PID); err == nil {
			children[info.Parent] = append(children[info.Parent], info.ID)
		}
	}
	if !id.Alive() { // Its pid may be another's by now.
		return nil
	}
	family := []ID{id}
	for i := 0; i < len(family); i++ {
		parent := family[i]
		for _, child := range children[parent.PID] {
			if child.Start >= parent.Start { // An older one had an earlier process of that pid as its parent.
				family = append(family, child)
			}
		}
		delete(children, parent.PID)
	}
	return family[1:]
}

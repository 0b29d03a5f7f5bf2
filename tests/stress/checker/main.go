// Checks with Porcupine that each history is linearizable: checker [FLAGS] FILE...
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"sort"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
)

const patience = 5 * time.Minute // for one key

// explain shows the end of the longest order that works, and the calls that none can place next.
func explain(part []porcupine.Operation, info porcupine.LinearizationInfo) string {
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	var text strings.Builder
	placed := map[int]bool{}
	for position, index := range longest {
		placed[index] = true
		if position >= len(longest)-12 {
			fmt.Fprintf(&text, "\n  fits: %+v", part[index].Input)
		}
	}
	shown := 0
	for index := 0; index < len(part) && shown < 6; index++ {
		if !placed[index] {
			fmt.Fprintf(&text, "\n  left: %+v", part[index].Input)
			shown++
		}
	}
	return text.String()
}

func check(events []event, r rules) error {
	parts, err := byKey(events)
	if err != nil {
		return err
	}
	if len(parts) == 0 {
		return errors.New("the history has no calls that were served")
	}
	for key, part := range parts {
		sort.Slice(part, func(a, b int) bool { return part[a].Call < part[b].Call })
		switch porcupine.CheckOperationsTimeout(r.model(), part, patience) {
		case porcupine.Unknown:
			return fmt.Errorf("key %s: no verdict in %v", key, patience)
		case porcupine.Illegal:
			_, info := porcupine.CheckOperationsVerbose(r.model(), part, patience)
			return fmt.Errorf("key %s is not linearizable%s", key, explain(part, info))
		}
	}
	return nil
}

func checkFile(path string, r rules) (int, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	events, err := readHistory(file)
	if err != nil {
		return 0, err
	}
	return len(events), check(events, r)
}

func main() {
	var r rules
	flag.BoolVar(&r.evicts, "evicts", false, "let any key vanish at any time")
	flag.DurationVar(&r.slack, "slack", 3*time.Millisecond, "the error allowed in times of expiry")
	flag.DurationVar(&r.lag, "lag", 0, "how much more a read may understate the time left: a read lease")
	flag.Parse()
	if flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: checker [-evicts] [-slack DURATION] [-lag DURATION] HISTORY...")
		os.Exit(2)
	}
	total := 0
	for _, path := range flag.Args() {
		count, err := checkFile(path, r)
		if err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", path, err)
			os.Exit(1)
		}
		total += count
	}
	fmt.Printf("linearizable: %d calls in %d histories\n", total, flag.NArg())
}

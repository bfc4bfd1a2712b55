// Command manual writes the man pages and shell completions, from the programs' own help.
//
//	manual SHARE-DIR BIN-DIR
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"mpshare.dev/mpshare/cli"
	"mpshare.dev/mpshare/internal/version"
)

// daemons have no command tree to describe them.
var daemons = map[string]string{
	"mpsd":        "Own a node's GPUs, its ledger of shares and its MPS daemons",
	"mpshare-nri": "Give annotated pods their GPU shares, as containerd's NRI plugin",
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: manual SHARE-DIR BIN-DIR")
	}
	if err := write(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func write(share, bin string) error {
	root := cli.NewCommand()
	root.DisableAutoGenTag = true
	root.InitDefaultCompletionCmd()
	header := func(section string) *doc.GenManHeader {
		return &doc.GenManHeader{Section: section, Source: "mpshare " + version.Version, Manual: "mpshare"}
	}
	var err error
	in := func(dir string) string {
		err = errors.Join(err, os.MkdirAll(filepath.Join(share, dir), 0o755))
		return filepath.Join(share, dir)
	}
	bash, zsh, fish := in("bash-completion/completions"), in("zsh/site-functions"), in("fish/vendor_completions.d")
	man1, man8 := in("man/man1"), in("man/man8")
	err = errors.Join(err,
		root.GenBashCompletionFileV2(bash+"/mpshare", true),
		root.GenZshCompletionFile(zsh+"/_mpshare"),
		root.GenFishCompletionFile(fish+"/mpshare.fish", true),
		doc.GenManTree(root, header("1"), man1),
	)
	for name, short := range daemons {
		help, failed := exec.Command(filepath.Join(bin, name), "-help").CombinedOutput()
		if failed != nil {
			return fmt.Errorf("%s -help: %w", name, failed)
		}
		_, flags, _ := strings.Cut(string(help), "Flags:\n")
		page := &cobra.Command{Use: name, Short: short, DisableAutoGenTag: true,
			Long: short + ". `mpshare setup` installs it as a service. Its flags:\n\n```\n" + flags + "```"}
		page.Flags().BoolP("help", "h", false, "list the flags")
		err = errors.Join(err, doc.GenManTree(page, header("8"), man8))
	}
	return err
}

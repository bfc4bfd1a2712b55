version: "2"

run:
  build-tags: [node]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocritic
    - intrange
    - lll
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    lll: {line-length: 140, tab-width: 1}
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB"}]
        - name: error-naming
        - name: error-return
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-declaration
    # Imports run one way: cmd -> cli, plugin, hook or mpsd -> internal -> the plain records.
    depguard:
      rules:
        internal:
          files: ["${config-path}/internal/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/cli, desc: internal is below the programs}
            - {pkg: mpshare.dev/mpshare/mpsd, desc: internal is below the programs}
            - {pkg: mpshare.dev/mpshare/plugin, desc: internal is below the programs}
            - {pkg: mpshare.dev/mpshare/hook, desc: internal is below the programs}
        mpsd:
          files: ["${config-path}/mpsd/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/cli, desc: mpsd knows no front end}
            - {pkg: mpshare.dev/mpshare/plugin, desc: mpsd knows no front end}
            - {pkg: mpshare.dev/mpshare/hook, desc: mpsd knows no front end}
        cli:
          files: ["${config-path}/cli/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/mpsd, desc: programs share code only through internal}
            - {pkg: mpshare.dev/mpshare/plugin, desc: programs share code only through internal}
            - {pkg: mpshare.dev/mpshare/hook, desc: programs share code only through internal}
        plugin:
          files: ["${config-path}/plugin/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/mpsd, desc: programs share code only through internal}
            - {pkg: mpshare.dev/mpshare/cli, desc: programs share code only through internal}
            - {pkg: mpshare.dev/mpshare/hook, desc: programs share code only through internal}
        hook:
          files: ["${config-path}/hook/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/mpsd, desc: programs share code only through internal}
            - {pkg: mpshare.dev/mpshare/cli, desc: programs share code only through internal}
            - {pkg: mpshare.dev/mpshare/plugin, desc: programs share code only through internal}
        small-hook:
          files: ["${config-path}/hook/**", "${config-path}/internal/{api,edits,request,config}/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/internal/placement, desc: the hook links these packages and starts with every container}
            - {pkg: mpshare.dev/mpshare/internal/document, desc: the hook links these packages and starts with every container}
        records:
          files: ["${config-path}/internal/{booking,node,problem,refusal,size}/**", "!$test"]
          list-mode: strict
          allow: [$gostd, golang.org/x/text, mpshare.dev/mpshare/internal/node$, mpshare.dev/mpshare/internal/refusal, mpshare.dev/mpshare/internal/size]
        kubernetes:
          files: ["!${config-path}/plugin/dra/**", "!${config-path}/tests/**", "!$test"]
          deny:
            - {pkg: k8s.io/client-go, desc: only plugin/dra talks to Kubernetes}
            - {pkg: sigs.k8s.io/controller-runtime, desc: only plugin/dra talks to Kubernetes}
        nvml:
          files: ["!${config-path}/mpsd/**", "!${config-path}/tests/**"]
          deny:
            - {pkg: github.com/NVIDIA/go-nvml, desc: only mpsd links NVML}
        shipped:
          files: ["!${config-path}/tests/**", "!$test"]
          deny:
            - {pkg: mpshare.dev/mpshare/tests, desc: shipped programs have no fake mode}
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
